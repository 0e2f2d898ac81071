// Package kubernetes tests sandmesh-kube and the manifests against a real API server and a real mesh, on loopback.
//
// No kubelet, scheduler, CNI or controller of Kubernetes runs, and nor does agent-sandbox's. The tests
// play their parts: they start the programs that the manifests describe, and write pods and their status.
package kubernetes
