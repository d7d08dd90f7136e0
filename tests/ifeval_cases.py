"""Replies that follow each type of IFEval instruction, and replies that do not."""

ENGLISH = "The weather is lovely today and we should all go for a long walk in the park."
GERMAN = "Das Wetter ist heute sehr schön und wir sollten alle im Park spazieren gehen."

# For each type: its arguments, a reply that follows it, and replies that do not.
CASES = {
    "change_case:capital_word_frequency": (
        {"capital_relation": "less than", "capital_frequency": 3},
        "A WELL-KNOWN Fact.",
        "A WELL KNOWN Fact.",
    ),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH, GERMAN.upper()),
    "change_case:english_lowercase": ({}, ENGLISH.lower(), ENGLISH, GERMAN.lower()),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Name a dog."}, "name a dog. Rex.", "Sure. Name a dog. Rex."),
    "combination:two_responses": ({}, "Tea\n******\nMilk", "Tea\n******\nTea", "Tea", "A ****** ****** B"),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[name] at [place]", "[name] at [\nplace]"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "Bye.\np. s. Write soon.", "Bye.\nPass it on."),
    "detectable_format:constrained_response": ({}, "Hm. My answer is maybe.", "Maybe."),
    "detectable_format:json_format": ({}, '```json\n{"a": 1}\n```', 'Here: {"a": 1}', "[" * 100_000),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Day", "num_sections": 2},
        "Day 1\nRest\nDay 2\nRun",
        "Day 1\nRest\nDay two\nRun",
    ),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "**Buy**\n* tea\n  - milk", "* a", "* a\n* b\n* c"),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*one* **two**", "**one** and * *"),
    "detectable_format:title": ({}, "<<Rain>>\nIt fell.", "<Rain>\nIt fell.", "<< >>"),
    "keywords:existence": ({"keywords": ["cat", "dog"]}, "Cats and a DOG.", "Cats alone."),
    "keywords:forbidden_words": ({"forbidden_words": ["cat", "dog"]}, "A catalog.", "A Dog."),
    "keywords:frequency": ({"keyword": "go", "relation": "at least", "frequency": 2}, "Go, go!", "Go!"),
    "keywords:letter_frequency": ({"letter": "t", "let_relation": "less than", "let_frequency": 2}, "Tea", "That"),
    "language:response_language": ({"language": "de"}, GERMAN, ENGLISH),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "elm"},
        'Oak first.\n\n"Elm," he said.',
        "Oak first.\n\nElms next.",
        "Oak first.\n\nElm next.\n\nAsh last.",
    ),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "A\n***\nB\n***", "A\n\nB", "A\n***\n***\nB"),
    "length_constraints:number_sentences": ({"relation": "at least", "num_sentences": 2}, "Hi. Bye!", "Hi Dr. Lee."),
    "length_constraints:number_words": ({"relation": "less than", "num_words": 3}, "One - two.", "One two three."),
    "punctuation:no_comma": ({}, "Yes please.", "Yes, please."),
    "startend:end_checker": ({"end_phrase": "Any questions?"}, '"Done. any questions?"', "Any questions? Bye."),
    "startend:quotation": ({}, '"One\nTwo"', 'He said "one"', '"'),
}
