from preflight.probes.xids import parse_log


def test_xids_since_the_driver_was_loaded():
    log = (
        "<4>[   10.000000] NVRM: Xid (PCI:0000:07:00): 79, pid=1, GPU has fallen off the bus.\n"
        "<4>[   20.000000] NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.90.07\n"
        "<4>[  100.000000] NVRM: Xid (PCI:0000:3B:00): 48, pid=7, name=python, An uncorrectable double bit error\n"
        "<4>[  400.000000] NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 48, pid='<unknown>'\n"
        "<4>NVRM: Xid (0000:86:00): 31, Ch 00000010\n"
    )
    assert parse_log(log, 1000).events == (("0000:3b:00", 48, 600), ("0000:86:00", 31, None))


def test_what_the_gpu_got_over_is_left_out():
    log = (
        "NVRM: Xid (PCI:0000:01:00): 145, RLW_REMAP Nonfatal XC0 i0 Link 02\n"
        "NVRM: Xid (PCI:0000:01:00): 154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)\n"
        "NVRM: Xid (PCI:0000:01:00): 154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)\n"
        "NVRM: Xid (PCI:0000:02:00): 149, NETIR Fatal XC0 i0 Link 03\n"
        "NVRM: Xid (PCI:0000:02:00): 154, GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)\n"
    )
    assert parse_log(log, 1000).events == (("0000:02:00", 149, None), ("0000:02:00", 154, None))
