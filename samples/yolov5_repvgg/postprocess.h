/* The board's side of a detector: from NNIE's output buffers to boxes. */
#ifndef POSTPROCESS_H
#define POSTPROCESS_H

#include <stdint.h>

/* One image's output: a plane for each channel, of 20.12 fixed-point values in padded rows. */
typedef struct {
    const int32_t *data;
    int width, height;
    int stride; /* bytes from one row to the next: a multiple of 16 with DDR3, of 32 with DDR4 */
} nnie_blob;

typedef struct {
    float left, top, right, bottom; /* in the pixels of the network's input */
    float score;
    int label; /* an index into head_class_names */
    int order; /* its place among the candidates, which settles equal scores */
} detection;

/* Decodes the blobs, given in the order of head_outputs, and runs NMS within each class.
   Returns how many detections it left at the start of `found`, best first. Nothing is allocated: `found` also holds
   the candidates, and if more than `capacity` reach `min_score`, the best of them are kept. */
int find_objects(const nnie_blob *blobs, float min_score, float max_iou, detection *found, int capacity);

#endif
