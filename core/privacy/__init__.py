"""What a run spends in privacy, given who could take part in its rounds."""
