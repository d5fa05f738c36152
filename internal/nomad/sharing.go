package nomad

// User is a feature of the agent that wants the way to Nomad which the agent's flags describe.
type User interface {
	// UseNomad is called once, before any duty starts. config is nil if there are no such flags.
	UseNomad(config *Config)
}
