# A cluster on AWS that grows with its jobs. This file has not been launched.
# Create its security group and role from cloud-access.yaml, and fill in the capitals.
# Then, from the checkout, with boto3 installed: ray up examples/cloud.yaml
# Nodes take minutes to start, so set cluster.wait = 900 in the job's --config file.
cluster_name: wayfold
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: eu-west-1
  # `ray down` deletes the nodes and their disks, so fetch your runs first.
  cache_stopped_nodes: false
  # Ray copies the private key to the head, so this cluster has a pair of its own.
  key_pair: {key_name: wayfold-cloud}
auth:
  ssh_user: admin

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m7i.xlarge
      ImageId: &image DEBIAN_12_AMI
      BlockDeviceMappings: &disk
        - DeviceName: /dev/xvda
          Ebs: {VolumeSize: 60, Encrypted: true, DeleteOnTermination: true}
      MetadataOptions: &metadata {HttpTokens: required}
      # Without a group on every node type, Ray makes one that opens SSH to the whole internet.
      SecurityGroupIds: &groups [SECURITY_GROUP_ID]
      # Without a profile, Ray gives the head full rights to EC2 and S3. Workers have no role.
      IamInstanceProfile: {Name: wayfold-head}
  worker:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: c7i.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      MetadataOptions: *metadata
      SecurityGroupIds: *groups
      InstanceMarketOptions: {MarketType: spot}  # Chains and trials outlive a node that is taken back.

# Files are copied before any command runs, so the image must have rsync.
file_mounts:
  # From any folder but the checkout, Ray misses this file and stops before it copies anything.
  ~/.wayfold/source/cluster.exclude: cluster.exclude
  ~/.wayfold/source: .
rsync_filter: [cluster.exclude]

setup_commands:
  - sudo apt-get update && sudo apt-get install -y python3.11-venv
  - python3.11 -m venv ~/.wayfold/venv
  - cd ~/.wayfold/source && ../venv/bin/pip install --constraint constraints.txt . boto3
  - grep -qs .wayfold/venv ~/.bashrc || echo 'PATH=~/.wayfold/venv/bin:$PATH' >> ~/.bashrc
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_USAGE_STATS_ENABLED=0 ray start --address=$RAY_HEAD_IP:6379

# To rsync, a plus means "include". These are wayfold's files, and cluster.exclude stops all others.
# `make manifest` writes the rest of this file.
rsync_exclude: [
  + /LICENSE, + /MANIFEST.in, + /README.md, + /constraints.txt, + /pyproject.toml, + /setup.py,
  + /__init__.py, + /errors.py, + /interrupts.py, + /progress.py, + /py.typed, + /settings.py,
  + /algorithms/, + /algorithms/__init__.py, + /algorithms/cells.py, + /algorithms/changes.py,
  + /algorithms/compiled.py, + /algorithms/flows.py, + /algorithms/gate.py, + /algorithms/layout.py,
  + /algorithms/memo.py, + /algorithms/seeding.py, + /algorithms/squares.py,
  + /algorithms/control/, + /algorithms/control/__init__.py, + /algorithms/control/agent.py,
  + /algorithms/control/atlas.py, + /algorithms/control/counterfactuals.py,
  + /algorithms/control/evaluation.py, + /algorithms/control/explorer.py,
  + /algorithms/control/frontier.py, + /algorithms/control/markov_test.py,
  + /algorithms/control/optimality.py, + /algorithms/control/outcomes.py,
  + /algorithms/control/plan_check.py, + /algorithms/control/planning.py,
  + /algorithms/control/q_policy.py, + /algorithms/control/replay.py,
  + /algorithms/control/routes.py, + /algorithms/control/scouting.py,
  + /algorithms/control/settings.py, + /algorithms/control/survey.py,
  + /algorithms/control/surveying.py, + /algorithms/control/table_policy.py,
  + /algorithms/control/task_machine.py,
  + /algorithms/destinations/, + /algorithms/destinations/__init__.py,
  + /algorithms/destinations/atlas.py, + /algorithms/destinations/desk.py,
  + /algorithms/destinations/ensemble.py, + /algorithms/destinations/evaluation.py,
  + /algorithms/destinations/folds.py, + /algorithms/destinations/head.py,
  + /algorithms/destinations/inputs.py, + /algorithms/destinations/learning.py,
  + /algorithms/destinations/settings.py, + /algorithms/destinations/sites.py,
  + /algorithms/destinations/steps.py, + /algorithms/destinations/trainer.py,
  + /algorithms/destinations/withholding.py,
  + /algorithms/encoder/, + /algorithms/encoder/__init__.py, + /algorithms/encoder/agreement.py,
  + /algorithms/encoder/annealing.py, + /algorithms/encoder/block.py,
  + /algorithms/encoder/blocks.py, + /algorithms/encoder/cell.py,
  + /algorithms/encoder/classifier.py, + /algorithms/encoder/codes.py,
  + /algorithms/encoder/contrastive.py, + /algorithms/encoder/encoder.py,
  + /algorithms/encoder/features.py, + /algorithms/encoder/findings.py,
  + /algorithms/encoder/inputs.py, + /algorithms/encoder/learning.py,
  + /algorithms/encoder/linking.py, + /algorithms/encoder/loss.py, + /algorithms/encoder/match.py,
  + /algorithms/encoder/pk.py, + /algorithms/encoder/service.py, + /algorithms/encoder/settings.py,
  + /algorithms/encoder/trainer.py, + /algorithms/encoder/transitions.py,
  + /algorithms/experts/, + /algorithms/experts/__init__.py, + /algorithms/experts/batch.py,
  + /algorithms/experts/consistency.py, + /algorithms/experts/desk.py,
  + /algorithms/experts/discrimination.py, + /algorithms/experts/episode.py,
  + /algorithms/experts/expert.py, + /algorithms/experts/probing.py,
  + /algorithms/experts/reward.py,
  + /algorithms/phmm/, + /algorithms/phmm/__init__.py, + /algorithms/phmm/arrivals.py,
  + /algorithms/phmm/beam.py, + /algorithms/phmm/concentrations.py,
  + /algorithms/phmm/diagnostics.py, + /algorithms/phmm/dwell.py, + /algorithms/phmm/emissions.py,
  + /algorithms/phmm/evaluation.py, + /algorithms/phmm/filtering.py, + /algorithms/phmm/findings.py,
  + /algorithms/phmm/forecasts.py, + /algorithms/phmm/habits.py, + /algorithms/phmm/histories.py,
  + /algorithms/phmm/markov.py, + /algorithms/phmm/model.py, + /algorithms/phmm/moves.py,
  + /algorithms/phmm/patterns.py, + /algorithms/phmm/posterior.py, + /algorithms/phmm/predictive.py,
  + /algorithms/phmm/sampler.py, + /algorithms/phmm/scaling.py, + /algorithms/phmm/seating.py,
  + /algorithms/phmm/sequences.py, + /algorithms/phmm/start.py, + /algorithms/phmm/totals.py,
  + /algorithms/phmm/walkers.py, + /algorithms/phmm/weights.py, + /algorithms/phmm/withholding.py,
  + /algorithms/pooling/, + /algorithms/pooling/__init__.py, + /algorithms/pooling/evidence.py,
  + /algorithms/pooling/folding.py, + /algorithms/pooling/search.py,
  + /algorithms/pooling/sharing.py, + /algorithms/pooling/smoothing.py,
  + /algorithms/pooling/symbols.py, + /algorithms/pooling/teams.py,
  + /algorithms/privacy/, + /algorithms/privacy/__init__.py, + /algorithms/privacy/advice.py,
  + /algorithms/privacy/attacks.py, + /algorithms/privacy/uniqueness.py,
  + /algorithms/privacy/usefulness.py,
  + /algorithms/sweep/, + /algorithms/sweep/__init__.py, + /algorithms/sweep/rung.py,
  + /algorithms/sweep/trial.py,
  + /cli/, + /cli/__init__.py, + /cli/audit.py, + /cli/diff.py, + /cli/display.py, + /cli/embed.py,
  + /cli/fit.py, + /cli/flows.py, + /cli/judge.py, + /cli/main.py, + /cli/options.py,
  + /cli/predict.py, + /cli/problem.py, + /cli/summarise.py, + /cli/supervisor.py,
  + /cli/track_options.py,
  + /distributed/, + /distributed/__init__.py, + /distributed/chains.py, + /distributed/cluster.py,
  + /distributed/dqn.py, + /distributed/errands.py, + /distributed/expert_actor.py,
  + /distributed/expert_log.py, + /distributed/halving.py, + /distributed/joining.py,
  + /distributed/modules.py, + /distributed/panel.py, + /distributed/parcel.py,
  + /distributed/policy_learning.py, + /distributed/pulse.py, + /distributed/runtime.py,
  + /distributed/seat.py, + /distributed/settings.py, + /distributed/side_by_side.py,
  + /distributed/track_experts.py, + /distributed/trials.py, + /distributed/versions.py,
  + /envs/, + /envs/__init__.py, + /envs/arena.py, + /envs/arms.py, + /envs/artificial.py,
  + /envs/branching.py, + /envs/carts.py, + /envs/deadline.py, + /envs/episode_limit.py,
  + /envs/expert_source.py, + /envs/experts.py, + /envs/fingerprint.py, + /envs/grid.py,
  + /envs/ledger.py, + /envs/office.py, + /envs/sensor.py, + /envs/source.py, + /envs/store.py,
  + /envs/task_grid.py, + /envs/wrapper.py,
  + /jobs/, + /jobs/__init__.py, + /jobs/agent_steps.py, + /jobs/audit.py, + /jobs/code_changes.py,
  + /jobs/compare.py, + /jobs/diff.py, + /jobs/dqn_steps.py, + /jobs/embed.py,
  + /jobs/embed_learning.py, + /jobs/embed_settings.py, + /jobs/experts.py, + /jobs/export.py,
  + /jobs/figures.py, + /jobs/fit.py, + /jobs/fit_sampling.py, + /jobs/fit_settings.py,
  + /jobs/flows.py, + /jobs/judge.py, + /jobs/launch.py, + /jobs/plan_steps.py, + /jobs/predict.py,
  + /jobs/problem.py, + /jobs/sharing.py, + /jobs/summarise.py, + /jobs/survey_steps.py,
  + /jobs/sweep.py, + /jobs/sweep_settings.py, + /jobs/sweep_steps.py, + /jobs/track_input.py,
  + /jobs/train.py,
  + /reports/, + /reports/__init__.py, + /reports/agent_page.py, + /reports/audit.py,
  + /reports/changes.py, + /reports/destination_figures.py, + /reports/destinations.py,
  + /reports/embedding_plot.py, + /reports/geojson.py, + /reports/heat_map.py,
  + /reports/machine_plot.py, + /reports/maps.py, + /reports/movement.py,
  + /reports/movement_figures.py, + /reports/page.py, + /reports/pattern_words.py,
  + /reports/stops.py, + /reports/training_plots.py,
  + /reports/templates/, + /reports/templates/agent.html, + /reports/templates/audit.html,
  + /reports/templates/base.html, + /reports/templates/changes.html,
  + /reports/templates/compare.html, + /reports/templates/destination_places.html,
  + /reports/templates/destination_tracks.html, + /reports/templates/destination_visits.html,
  + /reports/templates/destinations.html, + /reports/templates/export.html,
  + /reports/templates/fixes.html, + /reports/templates/machines.html,
  + /reports/templates/movement.html, + /reports/templates/personal.html,
  + /reports/templates/sweep.html, + /reports/templates/train.html,
  + /storage/, + /storage/__init__.py, + /storage/agent_files.py, + /storage/batch_files.py,
  + /storage/checkpoints.py, + /storage/destination_files.py, + /storage/destination_model.py,
  + /storage/files.py, + /storage/leftovers.py, + /storage/load.py, + /storage/machine_files.py,
  + /storage/movement_files.py, + /storage/plan_images.py, + /storage/run_contents.py,
  + /storage/run_files.py, + /storage/run_folder.py, + /storage/step_input.py, + /storage/tables.py,
  + /storage/tensors.py, + /storage/trees.py, + /storage/visit_files.py, + /storage/walk_files.py,
  + /tracks/, + /tracks/__init__.py, + /tracks/calibration.py, + /tracks/cleaning.py,
  + /tracks/clock_changes.py, + /tracks/clock_faults.py, + /tracks/columns.py,
  + /tracks/csv_rows.py, + /tracks/csv_text.py, + /tracks/database.py, + /tracks/delimited.py,
  + /tracks/end_zones.py, + /tracks/exposure.py, + /tracks/features.py, + /tracks/fixes.py,
  + /tracks/gpx.py, + /tracks/grid.py, + /tracks/identities.py, + /tracks/kalman.py,
  + /tracks/labels.py, + /tracks/loading.py, + /tracks/lost_time.py, + /tracks/measuring.py,
  + /tracks/misreading.py, + /tracks/numbers.py, + /tracks/opened.py, + /tracks/ownership.py,
  + /tracks/parking.py, + /tracks/personal_data.py, + /tracks/petrack.py, + /tracks/preparation.py,
  + /tracks/projection.py, + /tracks/recipe.py, + /tracks/reused_tags.py, + /tracks/segmentation.py,
  + /tracks/selection.py, + /tracks/settings.py, + /tracks/sightings.py, + /tracks/smoothing.py,
  + /tracks/sources.py, + /tracks/spool.py, + /tracks/stay_rows.py, + /tracks/stay_segments.py,
  + /tracks/stays.py, + /tracks/summary.py, + /tracks/support.py, + /tracks/survey.py,
  + /tracks/tally.py, + /tracks/time_zones.py, + /tracks/times.py, + /tracks/trips.py,
  + /tracks/usable.py, + /tracks/visit_tables.py, + /tracks/visit_trips.py, + /tracks/visits.py,
  + /tracks/window.py, + /tracks/zone_files.py, + /tracks/zones.py,
]
