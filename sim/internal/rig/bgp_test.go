package rig

import (
	"os"
	"testing"
)

func TestEdgesRunTheShippedBIRDConfig(t *testing.T) {
	shipped, err := os.ReadFile("../../../deploy/bird/bird.conf")
	if err != nil {
		t.Fatal(err)
	}
	if string(shipped) != edgeBIRD {
		t.Error("bgp_edge.conf differs from deploy/bird/bird.conf: copy that file over it")
	}
}
