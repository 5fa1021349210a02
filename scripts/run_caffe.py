"""Run a network in Caffe 1.0: run_caffe.py PROTOTXT CAFFEMODEL FEED.npz OUTPUTS.npz. This runs on Python 3.6."""

import os
import sys

os.environ["GLOG_minloglevel"] = "2"  # noqa: SIM112

import caffe  # noqa: E402
import numpy as np  # noqa: E402

prototxt, caffemodel, feed, outputs = sys.argv[1:]
net = caffe.Net(prototxt, caffe.TEST, weights=caffemodel)
np.savez(outputs, **net.forward(**np.load(feed)))
