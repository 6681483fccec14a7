"""What people drew on their scans: outlines and masks."""
