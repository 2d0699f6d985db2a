"""The operating system: files, child processes, threads, /proc, ELF and HTTP."""
