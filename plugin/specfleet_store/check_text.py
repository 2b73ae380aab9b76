"""The text on which a target is scored. It is model-written.

Pods of different releases are compared by their scores, so it must never change. Each passage is read on its own, and
repeats some of its words, which a sound model of any language or field can predict from its cache.
"""

PASSAGES = (
    "The ferry to Skarrow Island leaves at seven each morning. When the wind is too strong, the ferry stays in the"
    " harbour, and the children of Skarrow Island have their lessons at home. Last winter the wind was too strong on"
    " eleven days.",
    "def count_words(lines):\n    counts = {}\n    for line in lines:\n        for word in line.split():\n"
    "            counts[word] = counts.get(word, 0) + 1\n    return counts\n\n\n"
    "def count_letters(lines):\n    counts = {}\n    for line in lines:\n",
    "Question: A box holds 12 eggs. How many eggs are in 3 boxes?\nAnswer: 3 boxes hold 3 * 12 = 36 eggs.\n"
    'As JSON: {"boxes": 3, "eggs_per_box": 12, "eggs": 36}',
    "Mi hermana trabaja en una panadería cerca de la estación. La panadería abre a las seis de la mañana.\n"
    "Meine Schwester arbeitet in einer Bäckerei. Die Bäckerei öffnet um sechs Uhr.",
    "今天下雨，所以我们在家里看书。如果明天不下雨，我们就去公园。\nСегодня идёт дождь, и мы читаем дома.",  # noqa: RUF001
)
