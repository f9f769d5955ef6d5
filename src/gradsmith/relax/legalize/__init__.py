"""LegalizeOps: ops as loop functions that a module holds."""
