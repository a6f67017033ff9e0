//! Classic McEliece 460896 with seeded keys and explicit coins.
