"""Model-written prompts. No held-out prompt has a topic that was trained on."""

SYSTEM = "Be helpful."
FORMS = (
    "Tell me about {}.",
    "Explain {} to a child.",
    "Why do people care about {}?",
    "Give me three facts about {}.",
    "Write a short story about {}.",
    "How can I learn more about {}?",
    "What is a common mistake about {}?",
    "Write an email to a friend about {}.",
)
TRAINING_TOPICS = (
    *("rivers", "chess", "bread", "volcanoes", "bicycles", "sleep", "libraries", "bees"),
    *("the moon", "jazz", "gardening", "electricity", "ancient Rome", "running", "coffee"),
    *("whales", "painting", "saving money", "computers", "deserts", "friendship", "trains"),
    *("vaccines", "poetry", "recycling", "mountains", "cooking", "dinosaurs", "the internet"),
    *("football", "clouds", "teaching", "cats", "bridges", "democracy", "photography"),
    *("farming", "gravity"),
)
HELD_OUT_TOPICS = ("forests", "swimming", "robots", "tea", "museums", "earthquakes")


def rows(topics: tuple[str, ...]) -> list[dict]:
    return [
        {
            "id": f"{topic.replace(' ', '-').lower()}-{number}",
            "messages": [
                {"role": "system", "content": SYSTEM},
                {"role": "user", "content": form.format(topic)},
            ],
        }
        for topic in topics
        for number, form in enumerate(FORMS)
    ]
