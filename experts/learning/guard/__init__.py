"""The guard, which benches a broken expert before any label shows it."""
