package nomadconfig

import "testing"

func TestAdvertise(t *testing.T) {
	dir := files{
		"a.hcl":  "advertise {\n  http = \"192.0.2.1\"\n  rpc = \"192.0.2.2:4647\"\n}\n",
		"b.json": `{"advertise": {"http": "[2001:db8::1]:4646"}}`,
	}.write(t)
	loads(t, Config{Advertise: Advertise{HTTP: "[2001:db8::1]:4646", RPC: "192.0.2.2:4647"}}, dir)

	for value, want := range map[string]string{
		"192.0.2.1": "192.0.2.1", " 192.0.2.1:4646": "192.0.2.1", "[2001:db8::1]:4646": "2001:db8::1", "[2001:db8::1]": "2001:db8::1",
		"nomad.example:4646": "invalid IP", "{{ GetPrivateIP }}": "invalid IP",
	} {
		if got := AdvertisedAddr(value).String(); got != want {
			t.Errorf("%q: got %s, want %s", value, got, want)
		}
	}
}
