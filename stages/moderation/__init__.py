"""Having an image classifier look at each output."""
