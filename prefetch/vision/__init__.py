"""Speeds up image pipelines by meeting readers and transforms where they are called."""
