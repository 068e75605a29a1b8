"""Plain words for the review page, whose reader knows no machine learning."""

# Each code of --accept: whether it bears on privacy, and what the check would have stopped.
ACCEPTED = {
    "person-key": (True, "The data seems to identify people, but they are not what is protected."),
    "key-spelling": (True, "One person may be under two spellings of an identifier, and so not protected."),
    "placeholder-key": (True, "Some identifiers look missing or rounded, so people may be mixed up or split."),
    "shared-image": (True, "One image is under several identifiers, and is not protected as a whole."),
    "shared-id": (True, "One identifier names several images, which are protected only together."),
    "augmented-copies": (True, "Versions of one photo count separately, so the photo is not protected."),
    "look-alikes": (True, "Data that was declared public or separate looks like the private data."),
    "class-names": (True, "Category names were taken as public, but may come from private data."),
    "burned-in": (True, "Some medical images show who the patient is, in the picture itself."),
    "shared-key": (True, "A row of a second table went to several records, and is not protected as a whole."),
    "other-release": (True, "Publishing may replace another model. That stays in the history, and adds to the risk."),
    "held-out-key": (False, "The test data has no identifiers, so it may hold people who were trained on."),
    "held-out-overlap": (False, "The test data overlaps the training data, so the scores may flatter the model."),
    "masks": (False, "Some files look like outlines of other images, and were used as images."),
    "paired-lists": (False, "Texts may have been matched with the wrong images."),
    "markup": (False, "Some texts hold computer code in place of words."),
    "no-text": (False, "Hardly any record has a usable text or category."),
    "no-gain": (False, "The data is too small for an improvement to be expected."),
    "collapsed-model": (False, "The model may give one answer to everything, or have broken down in training."),
    "unknown-license": (False, "The licence is not one that dpclip knows."),
}
UNKNOWN_CODE = (True, "A check that this version of dpclip does not know.")

# The scores that the page shows. The others are looser forms of these.
SCORES = {
    "image_retrieval_recall@1": "Finds the right image for a text",
    "text_retrieval_recall@1": "Finds the right text for an image",
    "mean_recall@1": "Finds the right match, both ways",
    "acc1": "Names the right category",
    "accuracy": "Names the right category",
    "mean_per_class_recall": "The same, all categories weighted alike",
    "balanced_accuracy": "The same, all categories weighted alike",
    "rarest_quarter_accuracy": "The same, for the rarest categories",
    "mean_average_precision": "Puts the images with a tag first",
    "mean_auroc": "Tells images with a tag from others (50 is chance)",
}
VERDICTS = {
    "better": "On the test data, the new model is clearly better.",
    "worse": "On the test data, the new model is clearly WORSE.",
    "same": "The new model is the same as the starting model.",
    "unclear": "There is too little test data to tell which model is better.",
}
