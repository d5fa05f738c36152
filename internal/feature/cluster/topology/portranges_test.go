package topology

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestPortRangesKeepWhatHasBeenMapped(t *testing.T) {
	got := PortRanges{{80, 80}, {20000, 32000}}.Grown(PortRange{81, 81}, PortRange{25000, 25000}, PortRange{65535, 65535})
	if want := (PortRanges{{80, 81}, {20000, 32000}, {65535, 65535}}); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestPortRangesAlwaysFitAndCover(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var ranges PortRanges
	for range 200 {
		var needed []PortRange
		for range random.IntN(2 * MostPortRanges) {
			port := uint16(1 + random.IntN(65535))
			needed = append(needed, PortRange{port, port})
		}
		ranges = ranges.Grown(needed...)
		lacks := slices.ContainsFunc(needed, func(r PortRange) bool { return !ranges.Contains(r.First) })
		if err := ranges.check(); err != nil || lacks {
			t.Fatalf("%v have become %v: %v", needed, ranges, err)
		}
	}
}
