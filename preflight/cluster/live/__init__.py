"""--live: the rehearsal of the job's communication."""
