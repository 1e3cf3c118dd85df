"""What is wrong with a trained model, whichever tool made it."""
