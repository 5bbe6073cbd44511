"""What lies in a dump's folder besides its records and its format's files."""

PLAN, FAILURES, ENGINES = "plan", "failures", "engines"
CARD, TRAINER_FLAGS, VOCAB = "README.md", "trainer_flags.txt", "vocab"
REGENERATED, REGENERATED_RECEIPT = "regenerated.jsonl", ".regenerated.done"
REGENERATED_FILES, REGENERATED_JOURNAL = "regenerated.*", f".{REGENERATED}.journal"
LOGS, SUBMISSIONS, WORKERS = "logs", "submissions", ".workers"
DAMAGED, RECEIPTS = "damaged", ".written"
VIEW, HALVES = "view.json", ("train", "validation")  # in a view's folder, and in a holdout's
