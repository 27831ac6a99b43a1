"""Running trained weights or an exported model on images."""
