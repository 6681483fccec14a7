"""What every job is made of: settings, the run, units of work, batches and steps."""
