package lookups_test

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"nomad-bridge-cni/internal/feature/policy/lookups"
	"nomad-bridge-cni/internal/feature/policy/spec"
)

func numbered(i int) netip.Addr { return netip.AddrFrom4([4]byte{198, 18, byte(i >> 8), byte(i)}) }

func answer(name string, i int, ttl time.Duration) lookups.Answer {
	return lookups.Answer{Name: name, Addrs: []netip.Addr{numbered(i)}, TTL: ttl}
}

func TestALookupLastsForItsTTLAndAtLeastAnHour(t *testing.T) {
	dir := lookups.Dir(t.TempDir())
	log := dir.Open("c")
	for _, c := range []struct {
		ttl, least time.Duration
		changes    int
	}{{0, time.Hour, 1}, {time.Hour, time.Hour, 0}, {24 * time.Hour, 24 * time.Hour, 1}, {time.Second, 24 * time.Hour, 0}} {
		changed := log.Add(answer("example.com", 1, c.ttl), lookups.Worth{})
		stored := dir.Read("c")
		if len(changed) != c.changes || len(stored) != 1 || stored[0].Left < c.least || stored[0].Left > c.least+time.Hour {
			t.Errorf("%+v: changed %v, stored %v", c, changed, stored)
		}
	}
}

func TestTheLimitSparesWhatIsListedOrConnected(t *testing.T) {
	dir := lookups.Dir(t.TempDir())
	log := dir.Open("c")
	worth := lookups.Worth{
		Listed:    func(name string) bool { return name == "listed" },
		Connected: func() map[netip.Addr]bool { return map[netip.Addr]bool{numbered(0): true} },
	}
	has := func(i int) bool {
		return slices.ContainsFunc(dir.Read("c"), func(l spec.Lookup) bool { return l.Addr == numbered(i) })
	}
	inForce := map[netip.Addr]bool{}
	add := func(name string, first, count int) {
		for i := first; i < first+count; i++ {
			for _, l := range log.Add(answer(name, i, 0), worth) {
				inForce[l.Addr] = l.Left > 0
			}
		}
	}
	add("listed", 0, 2)
	add("other", 2, 2*lookups.Limit)
	if !has(0) || !has(1) || has(2) {
		t.Error("names that are not listed have pushed out a listed one, or have no limit")
	}
	add("listed", 10_000, 2*lookups.Limit)
	if !has(0) || has(1) || !has(10_000+2*lookups.Limit-lookups.Kept+1) {
		t.Error("the connected and the newest should stay, and the oldest go")
	}
	stored := dir.Read("c")
	told := 0
	for _, in := range inForce {
		if in {
			told++
		}
	}
	if len(stored) > lookups.Limit || told != len(stored) {
		t.Errorf("%d are stored, and the changes add up to %d", len(stored), told)
	}
}

func TestMakingRoomTakesNoAddressOfTheAnswer(t *testing.T) {
	log := lookups.Dir(t.TempDir()).Open("c")
	worth := lookups.Worth{Listed: func(string) bool { return true }, Connected: func() map[netip.Addr]bool { return nil }}
	log.Add(answer("example.com", 0, 0), worth)
	for i := 1; i < lookups.Limit; i++ {
		log.Add(answer("other", i, 24*time.Hour), worth)
	}
	both := lookups.Answer{Name: "example.com", Addrs: []netip.Addr{numbered(0), numbered(lookups.Limit)}}
	closed := func(l spec.Lookup) bool { return l.Name == both.Name && l.Left == 0 }
	if changed := log.Add(both, worth); log.IsNew(both) || slices.ContainsFunc(changed, closed) {
		t.Error("an address that the client is about to be given has had to make room")
	}
}

func TestALineThatIsCutShortIsNoOtherName(t *testing.T) {
	dir := lookups.Dir(t.TempDir())
	if err := os.WriteFile(filepath.Join(string(dir), "c"), []byte("99999999 192.0.2.1 example.com"), 0o600); err != nil {
		t.Fatal(err)
	}
	dir.Open("c").Add(answer("example.com.other.test", 1, 0), lookups.Worth{})
	if got := dir.Read("c"); len(got) != 1 || got[0].Addr != numbered(1) {
		t.Errorf("got %v", got)
	}
}

func TestAFloodOfRefusalsIsBounded(t *testing.T) {
	dir := lookups.Dir(t.TempDir())
	log := dir.Open("c")
	for i := range 1000 {
		log.Refuse(fmt.Sprint("n", i))
	}
	if refusals := dir.Open("c").Refusals(); len(refusals) != 64 || len(dir.Read("c")) > 0 {
		t.Errorf("%d refusals, and the lookups %v", len(refusals), dir.Read("c"))
	}
}
