model.vocabulary: [1000, 5000, 8000]
