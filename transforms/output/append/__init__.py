"""What --mode=append knows of the standing dataset, checks against it, and keeps of it."""
