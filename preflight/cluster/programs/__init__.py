"""Programs for the job's Python: 3.8 or later, with torch but without preflight. They speak JSON, a line at a time."""
