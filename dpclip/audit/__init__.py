"""An attack on the real training loop, with canaries. `dpclip.privacy.audit` turns its success into a bound on ε."""

from dpclip.audit.run import AuditResult, run_audit
from dpclip.config.commands import AuditConfig

__all__ = ["AuditConfig", "AuditResult", "run_audit"]
