"""Tables as people save them, and the join of a label table to scans."""
