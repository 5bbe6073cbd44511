"""The names of the files and folders in a dump, apart from its records and its format's files."""

PLAN, FAILURES, ENGINES = "plan", "failures", "engines"
CARD, TRAINER_FLAGS, VOCAB = "README.md", "trainer_flags.txt", "vocab"
REGENERATED = "regenerated.jsonl"
REGENERATED_FILES, REGENERATED_JOURNAL = "regenerated.*", f".{REGENERATED}.journal"
LOGS, SUBMISSIONS, WORKERS = "logs", "submissions", ".workers"
DAMAGED, RECEIPTS, DERIVED_GROUPS = "damaged", ".written", ".groups"
VIEW, HALVES = "view.json", ("train", "validation")  # a view's file, and a holdout's folders
