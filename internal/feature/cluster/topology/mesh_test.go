package topology

import "testing"

func TestMeshExtends(t *testing.T) {
	mesh := func(carrier string, peers ...Node) Mesh {
		return Mesh{Membership: Membership{Interface: carrier}, Peers: peers}
	}
	a, b, c := Node{ID: "a"}, Node{ID: "b"}, Node{ID: "c"}
	for name, test := range map[string]struct {
		later Mesh
		want  bool
	}{
		"a peer in between":         {mesh("eth0", a, b, c), true},
		"no change":                 {mesh("eth0", a, c), false},
		"a peer gone":               {mesh("eth0", a, b, Node{ID: "d"}), false},
		"a peer changed":            {mesh("eth0", a, b, Node{ID: "c", MTU: 1400}), false},
		"this node changed as well": {mesh("eth1", a, b, c), false},
	} {
		if got := test.later.Extends(mesh("eth0", a, c)); got != test.want {
			t.Errorf("%s: got %t, want %t", name, got, test.want)
		}
	}
}
