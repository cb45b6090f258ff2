"""What the ops that mix along a sequence share: packed boundaries, chunks and strided tiles."""
