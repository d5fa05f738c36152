package clusteripam

import (
	"os"
	"strings"
	"testing"
)

func TestConflistsAsEditorsSaveThem(t *testing.T) {
	const text = `{"name": "lan", "plugins": [{"type": "macvlan", "ipam": {"type": "nomad-cluster-ipam", "namespace": "net"}}]}`
	utf16 := "\xfe\xff\x00" + strings.Join(strings.Split(text, ""), "\x00")
	for _, data := range []string{text, "\ufeff" + text, utf16} {
		o := commands{config: t.TempDir()}
		if err := os.WriteFile(o.config+"/lan.conflist", []byte(data), 0o600); err != nil {
			t.Fatal(err)
		}
		if configs, err := o.networks(); err != nil || len(configs) != 1 || configs[0].Network != "lan" || configs[0].Nomad.Namespace != "net" {
			t.Errorf("%.20q: got %v, %v", data, configs, err)
		}
	}
}
