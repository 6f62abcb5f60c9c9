"""The three Faust agents: intake, the ledger and the learner."""
