"""A small client for the Kubernetes API: list, watch, get and patch.

It is our own because lightkube 1.0.2 and kr8s 0.20.15 both failed at things that operators rely on, when
run against kube-apiserver 1.34. Neither notices a watch whose connection has gone silent, asks for
bookmarks, or gives an exec plugin KUBERNETES_EXEC_INFO. lightkube also refuses exec plugins of API version
v1, fails on those that issue a certificate, and does not merge the files in $KUBECONFIG. kr8s ignores
`tokenFile`, leaves a client's private key in a temporary file, and scales by patching the whole workload,
which a Role for the `scale` subresource does not allow. With either, most of this package would stay.
"""
