# The security group and the head's role for cloud.yaml. This file has not been launched.
#   aws cloudformation deploy --region eu-west-1 --stack-name wayfold \
#     --template-file examples/cloud-access.yaml --capabilities CAPABILITY_NAMED_IAM \
#     --parameter-overrides Vpc=VPC_ID SshFrom=YOUR_ADDRESS/32
#   aws cloudformation describe-stacks --region eu-west-1 --stack-name wayfold   # SecurityGroupId
AWSTemplateFormatVersion: "2010-09-09"

Parameters:
  Vpc:
    Type: AWS::EC2::VPC::Id
    Description: A VPC with a public subnet, such as the region's default one.
  SshFrom:
    Type: String
    Description: The addresses from which you run `ray up`, such as 203.0.113.7/32.
    AllowedPattern: '(\d{1,3}\.){3}\d{1,3}/(1[6-9]|2\d|3[0-2])'
    ConstraintDescription: must be an IPv4 range no wider than /16

Resources:
  Nodes:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: The nodes of the wayfold cluster
      VpcId: {Ref: Vpc}
      SecurityGroupIngress: [{IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshFrom}}]
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties: {GroupId: {Ref: Nodes}, SourceSecurityGroupId: {Ref: Nodes}, IpProtocol: "-1"}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: wayfold-head, Roles: [{Ref: HeadRole}]}
  # Ray's autoscaler lists, starts, tags and terminates workers. It tags each with cluster_name.
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      Policies:
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ec2:DescribeInstances
                Resource: "*"  # AWS has no narrower scope for it.
              - Effect: Allow
                Action: ec2:RunInstances
                Resource: {Fn::Sub: "arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"}
                Condition: {StringEquals: {aws:RequestTag/ray-cluster-name: wayfold}}
              - Effect: Allow
                Action: ec2:RunInstances
                Resource:
                  - Fn::Sub: arn:aws:ec2:${AWS::Region}::image/*
                  - Fn::Sub: arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:key-pair/wayfold-cloud*
                  - Fn::Sub: arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*
                  - Fn::Sub: arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:security-group/${Nodes}
                  - Fn::Sub: arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:spot-instances-request/*
                  - Fn::Sub: arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:subnet/*
                  - Fn::Sub: arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:volume/*
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: {Fn::Sub: "arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"}
                Condition: {StringEquals: {ec2:CreateAction: RunInstances}}
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: {Fn::Sub: "arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"}
                Condition: {StringEquals: {aws:ResourceTag/ray-cluster-name: wayfold}}
              # An account's first spot instance makes AWS create its own role for them.
              - Effect: Allow
                Action: iam:CreateServiceLinkedRole
                Resource: {Fn::Sub: "arn:aws:iam::${AWS::AccountId}:role/aws-service-role/spot.amazonaws.com/*"}
                Condition: {StringEquals: {iam:AWSServiceName: spot.amazonaws.com}}

Outputs:
  SecurityGroupId: {Value: {Ref: Nodes}}
