"""What a step passes before it teaches: the stream's clock, the labels' history, the stall detector and the damper."""
