package ledger_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/result"
)

// fixture returns a record that a real ADD wrote with the conflist of that name.
// Never regenerate one: it stands for containers that run across an upgrade.
func fixture(tb testing.TB, name string) []byte {
	tb.Helper()
	data, err := os.ReadFile("testdata/v1/" + name + ".json")
	must(tb, err)
	return data
}

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// leaves files each scalar of a JSON document under its path.
func leaves(into map[string]string, path string, data json.RawMessage) map[string]string {
	var object map[string]json.RawMessage
	var list []json.RawMessage
	switch {
	case json.Unmarshal(data, &object) == nil:
		for key, value := range object {
			leaves(into, path+"."+key, value)
		}
	case json.Unmarshal(data, &list) == nil:
		for i, value := range list {
			leaves(into, fmt.Sprintf("%s[%d]", path, i), value)
		}
	default:
		into[path] = string(data)
	}
	return into
}

// keepsScalars fails unless written has every scalar of released in the same place.
// The revision is exempt: it is a hash that is worked out anew and never read.
func keepsScalars(t *testing.T, name string, released, written []byte) {
	t.Helper()
	kept := leaves(map[string]string{}, "", written)
	for path, value := range leaves(map[string]string{}, "", released) {
		if kept[path] != value && path != ".revision" && path != ".network.revision" {
			t.Errorf("%s: %s was %s and is written as %q", name, path, value, kept[path])
		}
	}
}

func newStore(t *testing.T) ledger.Store {
	t.Helper()
	s := ledger.Store{Dir: filepath.Join(t.TempDir(), "state"), Durable: t.TempDir()}
	must(t, s.Create())
	return s
}

func TestVersion1RecordsOpenWhole(t *testing.T) {
	for name, want := range map[string]string{
		"dual-stack": "shop 172.26.112.2 [172.26.112.2 fd6e:6f6d:6164:2::2] [192.0.2.10:8080/udp 8080/tcp]",
		"macvlan":    "shop 192.0.2.101 [192.0.2.101] [192.0.2.10:8081/udp 8081/tcp]",
	} {
		data := fixture(t, name)
		r, err := ledger.DecodeRecord(ledger.Ready, data)
		must(t, err)
		if got := fmt.Sprint(r.Job.ID+" ", r.Advertised(), r.Addrs(), r.Ports.Mappings); got != want {
			t.Errorf("%s: got %s, want %s", name, got, want)
		}
		merged, err := result.Decode(r.Result)
		must(t, err)
		if addrs := result.Addresses(merged, r.Advertise); len(addrs) == 0 || addrs[0].Addr() != r.Advertised() {
			t.Errorf("%s: the result has %v", name, addrs)
		}
		keepsScalars(t, name, data, ledger.EncodeRecord(r))
	}
}

func TestDamagedRecordsAreRefused(t *testing.T) {
	whole := string(fixture(t, "macvlan"))
	damaged := []string{
		"null",
		strings.Replace(whole, `"version":1`, `"version":999`, 1),
		strings.Replace(whole, `"containerID":"`, `"containerID":"../`, 1),
		strings.Replace(whole, `"ifName":"eth0"`, `"ifName":""`, 1),
		strings.Replace(whole, `"name":"macvlan"`, `"name":""`, 1),
	}
	for length := range len(whole) {
		damaged = append(damaged, whole[:length])
	}
	for _, text := range damaged {
		if r, err := ledger.DecodeRecord(ledger.Ready, []byte(text)); r != nil || !errors.Is(err, ledger.ErrDamaged) {
			t.Fatalf("got %v for %s", err, text)
		}
	}
}

func TestStoreSetsDamagedRecordsApart(t *testing.T) {
	s := newStore(t)
	data := fixture(t, "macvlan")
	r, err := ledger.DecodeRecord(ledger.Ready, data)
	must(t, err)
	must(t, s.Put(r))
	for name, content := range map[string][]byte{"cut@eth0.json": data[:99], "misfiled@eth0.json": data, "killed@eth0.json.tmp": data} {
		must(t, os.WriteFile(filepath.Join(s.Dir, string(ledger.Ready), name), content, 0o600))
	}
	records, damaged, err := s.All(ledger.Ready)
	if err != nil || len(records) != 1 || records[0].Key() != r.Key() || fmt.Sprint(damaged) != "[cut@eth0 misfiled@eth0]" {
		t.Errorf("got %v, damaged %v, %v", records, damaged, err)
	}

	for range 2 {
		must(t, s.BeginRemoval(r.Key()))
		must(t, s.Delete(ledger.Ready, r.Key()))
	}
	if pending, err := s.Get(ledger.Pending, r.Key()); pending == nil || pending.Phase != model.Removing || s.Has(ledger.Ready, r.Key()) {
		t.Errorf("the record did not move to the pending folder: %v", err)
	}
}

func TestPhaseDecidesTheFolder(t *testing.T) {
	r, err := ledger.DecodeRecord(ledger.Ready, fixture(t, "macvlan"))
	must(t, err)
	for _, c := range []struct {
		put, read model.Phase
		folder    ledger.Folder
		result    json.RawMessage
	}{
		{model.Adding, model.Adding, ledger.Pending, nil},
		{model.Adding, model.Adding, ledger.Pending, r.Result},
		{model.Attached, model.Attached, ledger.Ready, r.Result},
		{model.Dead, model.Attached, ledger.Ready, r.Result},
		{model.Removing, model.Removing, ledger.Pending, r.Result},
		{model.Removing, model.Removing, ledger.Pending, nil},
	} {
		s, rec := newStore(t), r.In(c.put)
		rec.Result = c.result
		must(t, s.Put(rec))
		got, err := s.Latest(rec.Key())
		must(t, err)
		if got.Phase != c.read || !s.Has(c.folder, rec.Key()) {
			t.Errorf("%s with %d bytes of result: read as %s, want %s in %s", c.put, len(c.result), got.Phase, c.read, c.folder)
		}
	}
}

func TestRecordsAreListedNewestFirst(t *testing.T) {
	s := newStore(t)
	for id, order := range map[string]time.Duration{"a": 2, "b": 0, "c": 3, "d": 2} {
		must(t, s.Put(&model.Attachment{ContainerID: id, IfName: "eth0", Network: model.Network{Name: "apps"}, Phase: model.Attached, Order: order}))
	}
	records, _, err := s.All(ledger.Ready)
	must(t, err)
	var ids []string
	for _, rec := range records {
		ids = append(ids, rec.ContainerID)
	}
	if want := []string{"c", "a", "d", "b"}; !slices.Equal(ids, want) {
		t.Errorf("got %v, want %v", ids, want)
	}
}

func FuzzRecord(f *testing.F) {
	f.Add(fixture(f, "dual-stack"))
	f.Add(fixture(f, "macvlan"))
	f.Add([]byte(`{"version":1,"containerID":"c","ifName":"e","network":{"name":"n"},"interfaces":[null],"steps":[{}],"dropIn":[null]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		r, err := ledger.DecodeRecord(ledger.Ready, data)
		if err != nil {
			if !errors.Is(err, ledger.ErrDamaged) {
				t.Error(err)
			}
			return
		}
		if strings.ContainsAny(string(r.Key()), "/ \n\x00") {
			t.Errorf("key %q of %s at %s", r.Key(), r, r.Advertised())
		}
		written := ledger.EncodeRecord(r)
		again, err := ledger.DecodeRecord(ledger.Ready, written)
		must(t, err)
		// Writing drops empty lists, so the text is stable from the second copy on.
		written = ledger.EncodeRecord(again)
		if again, err = ledger.DecodeRecord(ledger.Ready, written); err != nil || !bytes.Equal(ledger.EncodeRecord(again), written) {
			t.Errorf("%s does not survive being stored: %v", written, err)
		}
	})
}
