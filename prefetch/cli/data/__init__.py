"""What the commands read: generated data, a folder of images, or the user's own loader."""
