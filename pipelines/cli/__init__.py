"""What the commands share: flags, launching, progress and the summary."""
