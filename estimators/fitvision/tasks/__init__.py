"""What differs between the jobs: outputs, losses, decoding and the score."""
