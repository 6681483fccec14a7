"""Who is who: labels, ids, splits and thinning."""
