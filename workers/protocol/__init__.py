"""What a controller and its ranks say to each other, and the definitions that both must share."""
