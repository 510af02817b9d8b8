"""Generated datasets: part-whole shapes, and MultiMNIST-style and affNIST-style variants of an image dataset."""
