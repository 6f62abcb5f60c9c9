"""What a label passes before it teaches: its history, the stall detector and the outlier damper."""
