package tc

import "testing"

func TestAFilterBehindAnotherProgramsIsReported(t *testing.T) {
	const purpose = 1
	own := func(priority uint16) filter {
		return filter{direction: ingress, priority: priority, handle: handleOf(purpose, ingress, false), likeOurs: true}
	}
	for name, c := range map[string]struct {
		filters []filter
		behind  bool
	}{
		"theirs is first":             {[]filter{{direction: ingress, priority: 1}, own(2)}, true},
		"theirs has been moved":       {[]filter{own(2), {direction: ingress, priority: 3}}, false},
		"theirs is for the other way": {[]filter{{direction: egress, priority: 1}, own(2)}, false},
		"ours is not on the qdisc":    {[]filter{{direction: ingress, priority: 1}}, false},
	} {
		if err := (Link{filters: c.filters}).CheckFirst(purpose); (err != nil) != c.behind {
			t.Errorf("%s: got %v", name, err)
		}
	}
}
