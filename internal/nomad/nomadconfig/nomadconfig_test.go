package nomadconfig

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"syscall"
	"testing"
)

// files maps names to contents.
type files map[string]string

// write puts the files in a new directory, and returns that.
func (f files) write(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range f {
		path := filepath.Join(dir, name)
		must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		must(t, os.WriteFile(path, []byte(text), 0o644))
	}
	return dir
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func loads(t *testing.T, want Config, paths ...string) {
	t.Helper()
	got, faults := Load(paths)
	if len(faults) > 0 || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v with faults %v, want %+v", got, faults, want)
	}
}

const everySetting = `client {
  enabled                    = true
  cni_path                   = "/opt/site/plugins/:/usr/lib/cni"
  cni_config_dir             = "/etc/nomad/cni/"
  bridge_network_name        = "jobs0"
  bridge_network_subnet      = "10.9.0.0/20"
  bridge_network_subnet_ipv6 = "fd00:9::/80"
  network_interface          = "eth1"
  network_speed              = 1000
}
plugin "docker" {
  config {
    endpoint = "unix:///run/other.sock"
    volumes { enabled = true }
  }
}
`

const everyClientSettingInJSON = `{"cni_path": "/opt/site/plugins/:/usr/lib/cni", "cni_config_dir": "/etc/nomad/cni/",
	"bridge_network_name": "jobs0", "bridge_network_subnet": "10.9.0.0/20", "bridge_network_subnet_ipv6": "fd00:9::/80",
	"network_interface": "eth1", "network_speed": "1000"}`

func TestSpellingsOfOneConfiguration(t *testing.T) {
	want := Config{
		CNIPath: []string{"/opt/site/plugins", "/usr/lib/cni"}, CNIConfigDir: "/etc/nomad/cni",
		BridgeName: "jobs0", BridgeSubnet: "10.9.0.0/20", BridgeSubnetIPv6: "fd00:9::/80",
		NetworkInterface: "eth1", NetworkSpeed: 1000, DockerEndpoint: "unix:///run/other.sock",
	}
	const endpoint = `{"endpoint": "unix:///run/other.sock"}`
	for name, text := range map[string]string{
		"HCL":             everySetting,
		"CRLF":            strings.ReplaceAll(everySetting, "\n", "\r\n"),
		"one line":        strings.ReplaceAll(everySetting, "\n", " "),
		"capitals":        strings.NewReplacer("client", "Client", "cni_path", "CNI_PATH").Replace(everySetting),
		"assigned blocks": strings.NewReplacer("client {", "client = {", "config {", "config = {").Replace(everySetting),
		"JSON":            `{"client": ` + everyClientSettingInJSON + `, "plugin": {"docker": {"config": ` + endpoint + `}}}`,
		"JSON with lists": `{"client": [` + everyClientSettingInJSON + `], "plugin": [{"docker": [{"config": [` + endpoint + `]}]}]}`,
	} {
		t.Run(name, func(t *testing.T) { loads(t, want, files{"nomad.hcl": text}.write(t)) })
	}
}

func TestWhichValueCounts(t *testing.T) {
	dirIs := func(dir string) string { return `client { cni_config_dir = "` + dir + `" }` + "\n" }
	const docker = `plugin "docker" { config { endpoint = "unix:///a" } }` + "\n"
	const option = `client { options = { "docker.endpoint" = "unix:///option" } }` + "\n"
	for name, c := range map[string]struct {
		files files
		want  Config
	}{
		"empty file":              {files{"a.hcl": ""}, Config{}},
		"comments":                {files{"a.hcl": "# " + dirIs("/a") + "// " + dirIs("/b") + "/*\n" + dirIs("/c") + "*/"}, Config{}},
		"comment marks in values": {files{"a.hcl": dirIs("/a #b //c")}, Config{CNIConfigDir: "/a #b /c"}},
		"keys in other blocks": {files{"a.hcl": `client { meta { cni_path = "/a" } }
			server { cni_config_dir = "/b" }
			plugin "podman" { config { endpoint = "unix:///c" } }
			plugin "docker" { endpoint = "unix:///d" }`}, Config{}},
		"keys in a heredoc":       {files{"a.hcl": "note = <<EOF\n" + dirIs("/a") + "EOF\n"}, Config{}},
		"repeated foreign keys":   {files{"a.hcl": "client { meta { a = 1\n a = 2 } }\n" + dirIs("/a")}, Config{CNIConfigDir: "/a"}},
		"relative directories":    {files{"a.hcl": `client { cni_path = "bin::/b" }`}, Config{CNIPath: []string{"/bin", "/b"}}},
		"template":                {files{"a.hcl": `client { network_interface = "{{ GetAllInterfaces | attr \"name\" }}" }`}, Config{NetworkInterface: `{{ GetAllInterfaces | attr "name" }}`}},
		"later block":             {files{"a.hcl": dirIs("/a") + dirIs("/b") + "client {}"}, Config{CNIConfigDir: "/b"}},
		"later file":              {files{"10.hcl": dirIs("/a"), "9.json": `{"client": {"cni_config_dir": "/b"}}`}, Config{CNIConfigDir: "/b"}},
		"later empty string":      {files{"a.hcl": dirIs("/a"), "b.hcl": dirIs("")}, Config{CNIConfigDir: "/a"}},
		"later null":              {files{"a.hcl": dirIs("/a"), "b.json": `{"client": {"cni_config_dir": null}}`}, Config{CNIConfigDir: "/a"}},
		"later zero":              {files{"a.hcl": "client { network_speed = 5 }", "b.hcl": "client { network_speed = 0 }"}, Config{NetworkSpeed: 5}},
		"hidden file":             {files{".a.hcl": dirIs("/a")}, Config{CNIConfigDir: "/a"}},
		"files that are skipped":  {files{".#a.hcl": "{", "a.hcl~": "{", "#a.hcl#": "{", "nomad.env": "{", "a.HCL": "{", "sub.hcl/a.hcl": "{"}, Config{}},
		"later plugin config":     {files{"a.hcl": docker, "b.hcl": `plugin "docker" { config { allow_privileged = true } }`}, Config{}},
		"later empty config":      {files{"a.hcl": docker, "b.hcl": `plugin "docker" { config {} }`}, Config{DockerEndpoint: "unix:///a"}},
		"later other plugin":      {files{"a.hcl": docker + `plugin "raw_exec" { config { enabled = true } }`}, Config{DockerEndpoint: "unix:///a"}},
		"option":                  {files{"a.hcl": option}, Config{DockerEndpoint: "unix:///option"}},
		"option in JSON":          {files{"a.json": `{"client": {"options": {"docker.endpoint": "unix:///option"}}}`}, Config{DockerEndpoint: "unix:///option"}},
		"option beside a plugin":  {files{"a.hcl": docker, "b.hcl": option}, Config{DockerEndpoint: "unix:///a"}},
		"option beside no config": {files{"a.hcl": `plugin "docker" {}`, "b.hcl": option}, Config{DockerEndpoint: "unix:///option"}},
	} {
		t.Run(name, func(t *testing.T) { loads(t, c.want, c.files.write(t)) })
	}
}

func TestPathsCountInTheOrderGiven(t *testing.T) {
	dir := files{"a.hcl": `client { cni_config_dir = "/a", network_speed = 5 }`}.write(t)
	file := files{"client.conf": `client { cni_config_dir = "/b" }`}.write(t) + "/client.conf"
	must(t, os.Symlink(os.DevNull, dir+"/masked.hcl"))
	loads(t, Config{CNIConfigDir: "/b", NetworkSpeed: 5}, dir, file)
	loads(t, Config{CNIConfigDir: "/a", NetworkSpeed: 5}, file, dir)
}

func TestFaultyFileIsNamedAndLeftOut(t *testing.T) {
	for name, c := range map[string]struct{ text, want string }{
		"open block":      {"client {\n  cni_path = \"/b\"\n", ":3:2: object expected closing RBRACE"},
		"open string":     {"client {\r\n  cni_path = \"/b\r\n}", ":2:17: literal not terminated"},
		"no quotes":       {"client {\n  bridge_network_name = jobs\n}", ":2:25: Unknown token"},
		"list":            {"client {\n  cni_path = [\"/b\"]\n}", ":2:12: cni_path must be a string"},
		"list in JSON":    {"{\"client\": {\n\"cni_path\": [\"/b\"]}}", ":2:11: cni_path must be a string"},
		"speed":           {"client {\n  network_speed = \"1G\"\n}", ":2:17: network_speed must be a whole number"},
		"twice":           {"client {\n  cni_path = \"/b\"\n  cni_path = \"/c\"\n}", ":3:12: cni_path is set twice"},
		"no block":        {"\nclient = true", ":2:8: client must be a block"},
		"JSON token":      {"{\"client\": {\n\"cni_path\": /b}}", ":2:13: illegal char"},
		"JSON structure":  {"{\"client\": {\n\"cni_path\": ,}}", ":2:13: invalid character ','"},
		"byte order mark": {"\ufeffclient {}", ":1:1: Nomad reads only UTF-8 without a byte order mark"},
		"UTF-16":          {"\xff\xfec\x00", ":1:1: Nomad reads only UTF-8"},
		"Latin-1":         {"client {}\n# caf\xe9\n", ":2:6: illegal UTF-8 encoding"},
		"bad escape":      {`client { cni_path = "\777" }`, `: unquote "\777"`},
		"huge":            {strings.Repeat("\n", maxSize+1), ": it is larger than 1 MiB"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := files{"a.hcl": `client { cni_path = "/a" }`, "b.hcl": c.text, "c.hcl": "client { network_speed = 5 }"}.write(t)
			got, faults := Load([]string{dir})
			if len(faults) != 1 || !strings.HasPrefix(faults[0].Error(), dir+"/b.hcl"+c.want) {
				t.Errorf("got %v, want b.hcl%s", faults, c.want)
			}
			if !reflect.DeepEqual(got, Config{CNIPath: []string{"/a"}, NetworkSpeed: 5}) {
				t.Errorf("got %+v, want what the other files say", got)
			}
		})
	}
}

func TestUnreadablePaths(t *testing.T) {
	dir := t.TempDir()
	must(t, os.Symlink("nowhere", dir+"/link.hcl"))
	must(t, syscall.Mkfifo(dir+"/pipe.hcl", 0o600))
	_, faults := Load([]string{dir, dir + "/missing"})
	want := []*FileError{
		{File: dir + "/link.hcl", Cause: "no such file or directory"},
		{File: dir + "/pipe.hcl", Cause: "it is not a regular file"},
		{File: dir + "/missing", Cause: "no such file or directory"},
	}
	if !reflect.DeepEqual(faults, want) {
		t.Errorf("got %v, want %v", faults, want)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(everySetting)
	f.Add(`{"client": ` + everyClientSettingInJSON + `}`)
	f.Fuzz(func(t *testing.T, text string) {
		_, err := parse([]byte(text))
		if err == nil {
			return
		}
		fault := unparsable("nomad.hcl", []byte(text), err)
		if fault.Cause == "" {
			t.Errorf("%v is reported without a cause", err)
		}
	})
}
