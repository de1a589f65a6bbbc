"""Why a result needs review: the codes of `review_reasons`, each with the sentence that people are shown."""

REASONS = {
    "incomplete": "The file could not be read whole.",
    "possible_carcinoma": "Some tissue was scored as carcinoma, but too little or too unsurely for the label.",
    "possible_lesion": "Some tissue was scored as a lesion, but too little or too unsurely for the label.",
    "weak_evidence": "The label rests on little tissue, or on unsure scores.",
    "uncertain_class": "The kind of lesion is a close call.",
    "not_he": "The stain does not look like H&E; a model trained on H&E says nothing about other stains.",
    "ink": "Ink hides enough tissue to hold a lesion.",
    "out_of_focus": "Enough tissue to hold a lesion is out of focus.",
    "folded": "Enough tissue to hold a lesion is folded.",
    "bubble": "Enough tissue to hold a lesion lies under a bubble.",
    "too_small": "There is too little tissue to rule out a lesion.",
    "doubtful_scan": "The scan may not show the whole specimen as it is.",
}
