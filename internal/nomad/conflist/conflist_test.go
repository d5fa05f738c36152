package conflist

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"unicode/utf16"

	"github.com/containernetworking/cni/libcni"
)

const stock = `{
  "name": "apps",
  "cniVersion": "0.4.0",
  "disableCheck": true,
  "plugins": [
    {"type": "bridge", "big": 12345678901234567890, "url": "a//b<é>", "capabilities": {"ips": true, "mac": false},
     "ipam": {"type": "host-local", "subnet": "10.1.0.0/24", "dataDir": "/leases"}},
    {"type": "portmap", "capabilities": {"portMappings": true}}
  ]
}
`

const wrapped = `{"name":"apps","cniVersion":"0.4.0","disableCheck":true,"plugins":[{"type":"nomad-bridge-cni",` +
	`"capabilities":{"ips":true,"portMappings":true},"delegates":[` +
	`{"type":"bridge","big":12345678901234567890,"url":"a//b<é>","capabilities":{"ips":true,"mac":false},` +
	`"ipam":{"type":"host-local","subnet":"10.1.0.0/24","dataDir":"/leases"}},{"type":"portmap","capabilities":{"portMappings":true}}]}]}`

func inUTF16(order binary.AppendByteOrder, text string) string {
	var out []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		out = order.AppendUint16(out, unit)
	}
	return string(out)
}

func edited(old, replacement string) string { return strings.Replace(stock, old, replacement, 1) }

func compact(t *testing.T, m *Migration) string {
	t.Helper()
	var out bytes.Buffer
	if err := json.Compact(&out, m.Conflist); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	for name, c := range map[string]struct{ text, note string }{
		"plain":             {stock, ""},
		"CRLF":              {strings.ReplaceAll(stock, "\n", "\r\n"), ""},
		"BOM":               {"\ufeff" + stock, "1:1: the file starts with a byte order mark"},
		"UTF-16LE":          {inUTF16(binary.LittleEndian, "\ufeff"+stock), "1:1: the file is UTF-16"},
		"UTF-16BE":          {inUTF16(binary.BigEndian, "\ufeff"+stock), "1:1: the file is UTF-16"},
		"line comment":      {edited(`"apps",`, `"apps", // ours`), "2:19: JSON does not allow a comment"},
		"comment with CR":   {strings.ReplaceAll("// ours\n"+stock, "\n", "\r"), "1:1: JSON does not allow a comment"},
		"unended last line": {stock + "// end", "11:1: JSON does not allow a comment"},
		"block comment":     {edited(`"plugins": [`, `"plugins": /* two */ [`), "5:14: JSON does not allow a comment"},
		"trailing comma":    {edited("true}}\n", "true}},\n"), "8:64: JSON does not allow a trailing comma"},
		"already wrapped":   {wrapped, "already uses"},
	} {
		t.Run(name, func(t *testing.T) {
			f := Parse(nil, "a.conflist", []byte(c.text))
			m, err := f.Migrate()
			if err != nil {
				t.Fatal(err)
			}
			if got := compact(t, m); got != wrapped {
				t.Errorf("got  %s\nwant %s", got, wrapped)
			}
			if notes := strings.Join(m.Notes, "\n"); !strings.Contains(notes, c.note) || (c.note == "") != (notes == "") {
				t.Errorf("notes: %q, want %q", notes, c.note)
			}
			if dirs := f.LeaseDirs(); len(dirs) != 1 || dirs[0] != "/leases/apps" {
				t.Errorf("lease directories: %q", dirs)
			}
			if _, err := libcni.NetworkConfFromBytes([]byte(c.text)); (err == nil) != f.InForce() {
				t.Errorf("libcni says %v, and we say %v", err, f.Faults)
			}
		})
	}
}

func TestRefusals(t *testing.T) {
	for text, want := range map[string]string{
		"":                                            "1:1: the file is empty",
		"[]":                                          "1:1: a conflist is a JSON object",
		"\xff\xfe\x00\x00{\x00\x00\x00":               "1:1: the text is not UTF-8; save the file as UTF-8",
		inUTF16(binary.LittleEndian, stock):           "1:2: the text is not UTF-8; save the file as UTF-8",
		inUTF16(binary.BigEndian, stock):              "1:1: the text is not UTF-8; save the file as UTF-8",
		"# ours\n" + stock:                            "1:1: JSON does not allow a # comment",
		stock + stock:                                 "11:1: text follows the end",
		stock[:len(stock)-2]:                          "the file ends before",
		strings.Repeat("[", 1<<20):                    "far more brackets",
		edited(`"apps"`, `'apps'`):                    "2:11: ' is not a JSON quotation mark",
		edited(`"apps"`, "\u00a0\"apps\""):            "2:11: JSON does not allow the invisible character U+00A0",
		edited(`true,`, `True,`):                      "write true, false and null in lower case",
		edited(`"apps",`, `"apps"`):                   "3:3: malformed JSON",
		edited("é", "\xe9"):                           "6:66: the text is not UTF-8",
		edited(`"name"`, `"Name"`):                    "2:3: the network has no name",
		edited(`"apps"`, `"../x"`):                    "2:3: name: ",
		edited(`"0.4.0"`, `"9.0.0"`):                  "3:3: cniVersion: ",
		edited(`"type": "portmap",`, ``):              "8:5: a plugin has no type",
		edited(`0.0/24`, `0.1/24`):                    "7:37: plugins[0].ipam.subnet: 10.1.0.1/24 has host bits set",
		edited(`"disableCheck"`, `"name":"x",`+`"y"`): `4:3: the key "name" is given twice`,
		edited(`"portmap"`, `"macvlan"`):              `8:5: plugins[1]: bridge and macvlan would create the same interface`,
	} {
		if _, err := Parse(nil, "a.conflist", []byte(text)).Migrate(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q: got %v, want %q", text, err, want)
		}
	}
}

func TestFaultKeepsPunctuationInAValue(t *testing.T) {
	f := Parse(nil, "a.conflist", []byte(`{"name": "a", "cniVersion": "1.0.0", "plugins": [{"type": "nomad-bridge-cni",
"allowFrom": "10.0.0.0/8; 192.0.2.0/24"}]}`))
	want := Fault{Invalid, Position{2, 1}, `allowFrom: want a list in which each item is a string, not "10.0.0.0/8; 192.0.2.0/24"`, "correct the file there"}
	if len(f.Faults) != 1 || f.Faults[0] != want {
		t.Errorf("got %+v, want %+v", f.Faults, want)
	}
}

func TestMigrateSinglePlugin(t *testing.T) {
	m, err := Parse(nil, "lan.conf", []byte(`{"type": "macvlan", "name": "lan", "ipam": {"type": "dhcp"}}`)).Migrate()
	if err != nil {
		t.Fatal(err)
	}
	const want = `{"cniVersion":"0.4.0","name":"lan","plugins":[{"type":"nomad-bridge-cni","capabilities":{"ips":true},"delegates":[{"type":"macvlan","ipam":{"type":"dhcp"}}]}]}`
	if got := compact(t, m); got != want || len(m.Notes) != 3 {
		t.Errorf("got %s with notes %q", got, m.Notes)
	}
}

func TestMigrateSaysThatIngressOpens(t *testing.T) {
	m, err := Parse(nil, "a.conflist", []byte(`{"cniVersion": "1.0.0", "name": "a", "plugins": [{"type": "ptp", "ipam": {"type": "dhcp"}}, {"type": "firewall"}]}`)).Migrate()
	if err != nil || len(m.Notes) != 1 || !strings.Contains(m.Notes[0], `"ingress": "published"`) {
		t.Errorf("got %+v, %v", m, err)
	}
}

func TestQuote(t *testing.T) {
	for text, want := range map[string]string{"/a-b_c.d:0,Z@": "/a-b_c.d:0,Z@", "": "''", "a b": "'a b'", "a=é": "'a=é'", "a'b": `'a'\''b'`} {
		if got := Quote(text); got != want {
			t.Errorf("%q: got %s, want %s", text, got, want)
		}
	}
}

func TestLoad(t *testing.T) {
	first, second := t.TempDir(), t.TempDir()
	for path, text := range map[string]string{
		first + "/a.conflist": stock, first + "/a.conflist.new": stock, first + "/b.conflist": edited("10.1", "10.2"),
		first + "/c.conflist": `{"name": "c", "type": "bridge"}`, first + "/d.cfg": edited("apps", "d"), first + "/notes.txt": "{",
		second + "/copy.conflist": stock,
	} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for _, name := range []string{"/pipe.conf", "/pipe"} {
		if err := syscall.Mkfifo(second+name, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	files, err := Load(nil, []string{first, first + "/absent", second})
	var got []string
	for _, f := range files {
		got = append(got, filepath.Base(f.Path))
		for _, fault := range f.Faults {
			got = append(got, string(fault.Kind))
		}
	}
	const want = "a.conflist b.conflist duplicate c.conflist unloadable pipe.conf unloadable d.cfg ignored"
	if err != nil || strings.Join(got, " ") != want {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}

// Whatever migrate prints is a conflist that we accept and that needs no migration.
func FuzzMigrate(f *testing.F) {
	for _, seed := range []string{stock, wrapped, "\ufeff/**/" + stock, `{"type": "ptp", "name": "a", "ipam": {"type": "dhcp"},}`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := Parse(nil, "a.conflist", data).Migrate()
		if err != nil {
			return
		}
		migrated := Parse(nil, "a.conflist", m.Conflist)
		if migrated.Network == nil || !migrated.InForce() {
			t.Fatalf("%s: %v", m.Conflist, migrated.Faults)
		}
		if again, err := migrated.Migrate(); err != nil || !bytes.Equal(again.Conflist, m.Conflist) {
			t.Fatalf("%s changes again: %v", m.Conflist, err)
		}
	})
}
