"""The program that builds a sandbox and outlives its command.

    preflight -> the keeper -> the init -> the command

The keeper stays outside, and ends everything when preflight goes. The init is process 1 of the namespaces.

To start quickly, it is loaded as a top-level package: it imports only its own modules, by relative names, and light
parts of the standard library.
"""
