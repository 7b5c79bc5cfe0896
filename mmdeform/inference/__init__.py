"""Run a trained model on images, tiles and videos."""
