"""`dpclip audit`"""

from dpclip.cli.command import Report, settings_command
from dpclip.config.audit import AuditConfig


def audit(config: AuditConfig) -> Report:
    from dpclip.audit import run_audit

    return run_audit(config)


COMMAND = settings_command("audit", "Attack a run with canaries, for a lower bound on its ε.", AuditConfig, audit)
