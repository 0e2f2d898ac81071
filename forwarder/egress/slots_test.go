package egress

import "testing"

func TestFloodsLeaveRoomForASandboxThatHoldsFew(t *testing.T) {
	s := newSlots(1000, 400)
	var flooders []*sandbox
	for _, want := range []int{400, 300, 150, 75, 38} {
		box, held := new(sandbox), 0
		for s.take(box) {
			held++
		}
		if held != want {
			t.Fatalf("flooder %d holds %d slots, want %d", len(flooders), held, want)
		}
		flooders = append(flooders, box)
	}
	s.release(flooders[1])
	if s.take(flooders[1]) {
		t.Error("a flooder got back a slot while few are free")
	}
	if !s.take(new(sandbox)) {
		t.Error("an honest sandbox got no slot")
	}
}
