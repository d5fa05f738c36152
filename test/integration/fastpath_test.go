package integration

import (
	"encoding/json"
	"flag"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/policy"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/test/lab"
)

var (
	walkSeed   = flag.Uint64("fastpath-seed", 1, "the seed of TestFastPathEqualsTheFullComparison")
	walkRounds = flag.Int("fastpath-rounds", 3, "how many rounds of edits that test makes")
)

// The fast path writes without reading the kernel, so whatever it gets wrong stays wrong. This test
// makes random edits to a real host, each by the path that the code chooses. After every edit a full
// comparison must find nothing to do. After every round of edits, the digest and the tables must be
// those that a full comparison makes from nothing.
func TestFastPathEqualsTheFullComparison(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		lab.UnderInit()
		w := newWalk(h)
		for range *walkRounds {
			for _, edit := range w.shuffledEdits() {
				w.step(edit)
			}
			w.checkDigest()
			w.checkTables()
		}
		w.checkShares()
	})
}

// editKind names an edit by what decides its path.
type editKind string

const (
	plainAdd      editKind = "ADD"
	sharingAdd    editKind = "ADD that shares a port or a MAC"
	refusedAdd    editKind = "ADD that is refused"
	repeatedAdd   editKind = "repeated ADD"
	plainDel      editKind = "DEL"
	sharingDel    editKind = "DEL that shares a port or a MAC"
	lostFileDel   editKind = "DEL on a network whose file is lost"
	networkEdit   editKind = "ADD with an edited conflist"
	policyEdit    editKind = "new policy"
	peerJoin      editKind = "peer joins"
	sharingJoin   editKind = "peer joins with an address of the other mesh"
	peerLeave     editKind = "peer leaves"
	peerChange    editKind = "peer changes its addresses"
	peersConfirm  editKind = "other peers are unaware"
	listEdit      editKind = "peers change their jobs"
	nothingToEdit editKind = ""
)

// fastShares has, for each kind of edit, the least and the greatest percentage that may take the
// fast path. Without the least, a fast path that is never taken would pass.
var fastShares = map[editKind]struct{ least, most int }{
	plainAdd: {60, 100}, repeatedAdd: {30, 100}, plainDel: {60, 100},
	peerJoin: {60, 100}, peerLeave: {1, 100}, peerChange: {30, 100}, peersConfirm: {30, 100}, listEdit: {60, 100},
	sharingAdd: {0, 99}, sharingDel: {0, 99}, refusedAdd: {0, 100}, sharingJoin: {0, 100}, networkEdit: {0, 100},
	lostFileDel: {0, 0}, policyEdit: {0, 0},
}

// walk is a host under random edits. The edits themselves are in fastpath_edits_test.go.
type walk struct {
	h      *lab.Host
	random *rand.Rand
	log    *slog.Logger

	networks []*walkNetwork
	meshes   []*walkMesh
	running  []*walkContainer
	// spare are namespaces whose containers have been deleted.
	spare []*lab.Netns
	// serial numbers the containers, and the peers.
	serial int

	// story has a line for each edit so far.
	story     []string
	all, fast map[editKind]int
}

func newWalk(h *lab.Host) *walk {
	log, err := os.OpenFile(lab.DebugLog, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	h.Must(err)
	w := &walk{
		h:      h,
		random: rand.New(rand.NewPCG(*walkSeed, uint64(len(h.Firewall)))),
		log:    slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug})),
		all:    map[editKind]int{},
		fast:   map[editKind]int{},
	}
	h.T.Cleanup(func() {
		if h.T.Failed() {
			h.T.Logf("seed %d, the last of %d edits:\n%s", *walkSeed, len(w.story), strings.Join(w.story[max(0, len(w.story)-12):], "\n"))
		}
	})
	w.furnish()
	return w
}

// handle returns a new handle on the host, as each call and each duty of the agent has.
func (w *walk) handle() *reconcile.Host {
	features := reconcile.Features{policy.Feature{}, cluster.Feature{}}
	return reconcile.NewHost(features, config.DefaultOptions, w.log, os.Environ(), os.Stderr)
}

func (w *walk) tell(format string, args ...any) {
	w.story = append(w.story, fmt.Sprintf(format, args...))
}

// step makes one edit, and has a full comparison look at the result without changing it.
func (w *walk) step(edit func() editKind) {
	var kind editKind
	logged := w.h.TransactionsOf(func() { kind = edit() })
	if kind == nothingToEdit {
		return
	}
	w.story[len(w.story)-1] += fmt.Sprintf(" [%s: %d fast, %d full]", kind, logged.Fast, logged.Full)
	w.all[kind]++
	if logged.OnlyFast() {
		w.fast[kind]++
	}

	_, out, err := w.handle().Compare(w.h.T.Context())
	w.h.Must(err)
	w.h.Must(out.Err())
	if len(out.Drift) > 0 {
		w.h.T.Fatalf("a full comparison finds %q", out.Drift)
	}
	if w.h.T.Failed() {
		w.h.T.FailNow()
	}
}

// compareEverything runs a transaction with no edit, and returns how many differences it has mended.
func (w *walk) compareEverything() int {
	out, err := w.handle().Update(w.h.T.Context())
	w.h.Must(err)
	w.h.Must(out.Err())
	return len(out.Drift)
}

// checkDigest compares the counts of owners that the fast path has kept up with fresh ones. A wrong
// count does no harm until some later edit trusts it.
func (w *walk) checkDigest() {
	store := w.handle().Store
	kept := store.Digest()
	equal(w.h, "differences that a full comparison mends", w.compareEverything(), 0)
	fresh := store.Digest()
	if kept == nil || fresh == nil || len(fresh.Owners) == 0 {
		w.h.T.Fatalf("a digest is missing or empty: the edits left %+v, and a full comparison %+v", kept, fresh)
	}
	if !slices.Equal(kept.Owners, fresh.Owners) {
		w.h.T.Fatal("the digest's counts of owners are not those of a full comparison")
	}
}

// checkTables deletes our nftables tables, and has them written anew. That finds what a comparison
// tolerates, such as an element that it takes for that of a container whose record is lost.
func (w *walk) checkTables() {
	edited, tables := ownNFTObjects(w.h)
	contains(w.h, strings.Join(edited, "\n"), "rule inet "+policyTables, "element of set inet "+policyTables)
	w.h.Sh("nft 'delete table " + strings.Join(tables, "; delete table ") + "'")
	if w.compareEverything() == 0 {
		w.h.T.Fatal("a full comparison does not miss the tables")
	}
	rebuilt, _ := ownNFTObjects(w.h)
	w.h.Must(rebuilt.Diff(edited))
}

// ownNFTObjects returns a line for each chain, rule, set and element in our tables, as nft lists
// them, and the tables' names. It leaves out what packets add.
func ownNFTObjects(h *lab.Host) (lines lab.Snapshot, tables []string) {
	var listing struct {
		Nftables []map[string]struct {
			Family, Table, Name, Chain string
			Flags, Expr                json.RawMessage
			Elem                       []json.RawMessage
		}
	}
	h.Must(json.Unmarshal([]byte(h.Sh("nft --json --stateless list ruleset")), &listing))
	for _, entry := range listing.Nftables {
		for kind, o := range entry {
			if kind == "table" && strings.HasPrefix(o.Name, "nomad_cni") {
				tables = append(tables, o.Family+" "+o.Name)
			}
			if !strings.HasPrefix(o.Table, "nomad_cni") {
				continue
			}
			place := fmt.Sprint(kind, " ", o.Family, " ", o.Table, " ", o.Chain, o.Name, " ")
			lines = append(lines, place+string(o.Expr))
			if strings.Contains(string(o.Flags), "timeout") {
				continue
			}
			for _, element := range o.Elem {
				lines = append(lines, "element of "+place+string(element))
			}
		}
	}
	return lines, tables
}

func (w *walk) checkShares() {
	for _, kind := range slices.Sorted(maps.Keys(fastShares)) {
		want, all, fast := fastShares[kind], w.all[kind], w.fast[kind]
		w.h.T.Logf("%s: %d of %d took the fast path", kind, fast, all)
		if all == 0 || 100*fast < want.least*all || 100*fast > want.most*all {
			w.h.T.Errorf("%s: want some, and from %d%% to %d%% of them on the fast path", kind, want.least, want.most)
		}
	}
}
