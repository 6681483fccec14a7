"""From the files of --annotations to masks: survey them, match them to stacks, and paint them on the slices."""
